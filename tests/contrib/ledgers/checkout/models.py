from tests.contrib.ledgers import page

page.run("checkout/models.py", globals())

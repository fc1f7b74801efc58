from tests.contrib.ledgers import page

page.run_code_block("checkout/streaming.py", globals())

from tests.contrib.ledgers import page

page.run_code_block("journal/streaming.py", globals())

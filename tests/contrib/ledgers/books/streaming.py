from tests.contrib.ledgers import page

page.run_code_block("books/streaming.py", globals())

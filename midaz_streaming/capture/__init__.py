"""From an ORM write to an outbox row.

`receivers` handles each write: it locks the rows, reads their previous states through `tables`,
and has a `recorder` add them to the transaction's change log. Just before COMMIT, `commit` passes
that log to `classifier`, which decides the events, and stores the records that `builder` makes.
"""

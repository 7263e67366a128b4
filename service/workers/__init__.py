"""Workers: one process for each GPU, and one that compiles drafts."""

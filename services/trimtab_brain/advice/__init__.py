"""Works out a job's advice from its `history`, with no store. Start at `advisor.advise`."""

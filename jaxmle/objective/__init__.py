"""W, its derivatives and its information matrices, as functions of a flat vector."""

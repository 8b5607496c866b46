"""How long things live: counted handles, the streams that use them, and their release once that work is done."""

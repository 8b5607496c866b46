"""What `%load_ext cuda.core` adds to IPython, and how objects show in a notebook. None of it imports IPython."""

"""What `%load_ext cuda.core` adds to IPython. None of it imports IPython."""

"""The first release kept these classes here. They now live in `comex_fast.inference`."""

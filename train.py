"""Run comex-fast from a checkout. With no arguments it trains the default preset."""

from comex_fast.cli import main

if __name__ == "__main__":
    raise SystemExit(main())

from comex_fast.cli import main

raise SystemExit(main())

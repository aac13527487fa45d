from qualify.cli.main import main

raise SystemExit(main())

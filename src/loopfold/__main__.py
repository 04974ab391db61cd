from loopfold.cli.main import main

raise SystemExit(main())

from t2t_mtl.cli.main import main

raise SystemExit(main())

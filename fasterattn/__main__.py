from fasterattn.cli import main

raise SystemExit(main())

from sgdhess_fused.selfcheck import main

raise SystemExit(main())

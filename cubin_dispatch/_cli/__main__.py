import sys

from cubin_dispatch._cli import main

sys.exit(main())

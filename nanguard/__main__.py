import sys

from nanguard._cli import main

sys.exit(main())

"""``python -m nanguard`` is the ``nanguard`` command."""

import sys

from nanguard._cli import main

sys.exit(main())

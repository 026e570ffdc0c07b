"""`python -m rlx_jax`."""

import sys

from rlx_jax.cli import main

sys.exit(main())

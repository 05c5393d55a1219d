import sys

from _keras_capsules_cli import main

sys.exit(main())

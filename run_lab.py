"""The lab's command line, from a checkout. An installed lab has it as `slm-lab`."""

from slm_lab.cli.main import main

if __name__ == "__main__":
    main()

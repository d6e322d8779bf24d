"""`python -m hf_specprefill`, which is how `accelerate launch` starts the command line."""

from .cli.main import main

if __name__ == "__main__":
    main()

from jaxoff.cli import main

main()

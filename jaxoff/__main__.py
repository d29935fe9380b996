from jaxoff.cli.main import main

main()

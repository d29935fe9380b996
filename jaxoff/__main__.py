from jaxoff.cli.commands import main

main()

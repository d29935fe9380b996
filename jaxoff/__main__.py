from jaxoff.cli.launch import launch

launch()

from torchweld._tools.cli import main

main()

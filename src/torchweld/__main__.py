from torchweld._cli import main

main()

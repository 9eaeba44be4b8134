from reelrl.cli import main

main()

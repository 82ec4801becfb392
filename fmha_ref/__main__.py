from fmha_ref.cli import main

main()

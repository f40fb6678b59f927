from lightning_preempt._cli.main import main

main(prog_name="lightning-preempt")

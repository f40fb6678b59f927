"""The one way in which ranks talk: a mailbox in the rendezvous store, which every job has."""

"""torchrun, but with its store on loopback, where it would listen on every interface.

python loopback_torchrun.py LISTENING_FD ARGUMENTS...
"""

import sys
from functools import partial

from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

if __name__ == "__main__":
    static_tcp_rendezvous.TCPStore = partial(TCPStore, master_listen_fd=int(sys.argv[1]))
    run.main(sys.argv[2:])

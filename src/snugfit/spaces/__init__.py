"""Memory spaces off the device, and the tensors that live in them.

extent.py      a run of bytes in some space, which is loaded and stored while the device computes
host.py        pinned memory, reached by streams of its own
disk.py        files, with direct_io.py for the threads that reach them
home.py        the extent of an offloaded tensor, and how its values are loaded and stored
tensor.py      the class of such tensors
pieces.py      its ops, which never load a large one whole
moving.py      turns a plain tensor into one and back, for those who hold it
facts.py       which weights can be moved so
"""

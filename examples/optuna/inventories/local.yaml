provider: local
machines:
  count: 2
stack:
  tensorflow: none                   # train.py needs only Python

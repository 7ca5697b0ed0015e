from tdserve._proto import names_in

globals().update(names_in("tdserve/v1/admin.proto"))

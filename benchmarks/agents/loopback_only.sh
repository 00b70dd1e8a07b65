# Runs a command in a network namespace that has only loopback, since real Reverb listens on every interface.
if ! unshare --map-root-user --net ip link set lo up; then
    echo "this needs a network namespace with only loopback, and none can be made here (it takes unshare and ip)" >&2
    exit 1
fi
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"

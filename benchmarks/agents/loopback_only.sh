# Runs a command in a network namespace that has only loopback, since real Reverb listens on every interface.
if unshare --map-root-user --net ip link set lo up 2>/dev/null; then
    exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
fi
echo "no network namespace can be made here: real Reverb, where it runs, listens on every interface" >&2
exec "$@"

"""A Ceph administrator that stays connected, so that the model test can read every image after every step.

Each request is a line of JSON: the name of a method of `Admin`, and its arguments. Each reply is a line of JSON,
followed by the bytes that the method has returned, if any.
"""

import json
import subprocess
import sys

import rados
import rbd

LEASE_PREFIX = "lock.rbd-csi-lease."


class Admin:
    def __init__(self, config):
        self.config = config
        self.cluster = self.connect()
        self.opened = None

    def connect(self):
        cluster = rados.Rados(conffile=self.config, conf={"rbd_cache": "false", "rbd_skip_partial_discard": "false"})
        cluster.connect()
        return cluster

    def read(self, pool, name):
        with self.cluster.open_ioctx(pool) as ioctx, rbd.Image(ioctx, name, read_only=True) as image:
            return image.read(0, image.size())

    def read_snapshot(self, pool, name, snapshot, snapshot_id):
        """Looks on the image of that name and on its tombstones. Exactly one image must have the snapshot."""
        found = []
        with self.cluster.open_ioctx(pool) as ioctx:
            for listed in rbd.RBD().list(ioctx):
                if listed != name and not listed.startswith(name + ".deleted-"):
                    continue
                try:
                    image = rbd.Image(ioctx, listed, snapshot=snapshot, read_only=True)
                except rbd.ImageNotFound:
                    continue
                with image:
                    # An imported backup has a snapshot of the same name, under another ID.
                    if snapshot_id is None or any(snapshot_id in value for _, value in image.metadata_list()):
                        found.append(image.read(0, image.size()))
        if len(found) != 1:
            raise LookupError(f"{len(found)} images have the snapshot")
        return found[0]

    def describe(self, pool, name):
        with self.cluster.open_ioctx(pool) as ioctx, rbd.Image(ioctx, name, read_only=True) as image:
            try:
                parent = image.parent_id()
            except rbd.ImageNotFound:
                parent = None
            record = dict(image.metadata_list()).get("rbd-csi/volume", "null")
            return {"parent": parent, "record": json.loads(record)}

    def fill(self, pool, name, offset, length, byte):
        """Discards the range if the byte is 0."""
        with self.cluster.open_ioctx(pool) as ioctx, rbd.Image(ioctx, name) as image:
            if byte == 0:
                image.discard(offset, length)
            else:
                image.write(bytes([byte]) * length, offset)

    def write_file(self, pool, name, path):
        with self.cluster.open_ioctx(pool) as ioctx, rbd.Image(ioctx, name) as image, open(path, "rb") as file:
            image.write(file.read(), 0)

    def open(self, pool, name):
        ioctx = self.cluster.open_ioctx(pool)
        self.opened = (rbd.Image(ioctx, name), ioctx)

    def close(self):
        for handle in self.opened:
            handle.close()

    def remove_old_images(self, pool):
        """Frees the images that moves have left in the trash, unless a clone or a controller is in the way."""
        with self.cluster.open_ioctx(pool) as ioctx:
            for entry in list(rbd.RBD().trash_list(ioctx)):
                if ".moved-" in entry["name"] and entry["deferment_end_time"] > entry["deletion_time"]:
                    subprocess.run(
                        ["rbd", "-c", self.config, "trash", "rm", "--force", f"{pool}/{entry['id']}"],
                        capture_output=True,
                        check=False,
                    )

    def command(self, command):
        code, _, message = self.cluster.mon_command(json.dumps(command), b"")
        if code != 0:
            raise OSError(-code, message)
        self.cluster.wait_for_latest_osdmap()

    def next_client_id(self):
        cluster = self.connect()
        client_id = cluster.get_instance_id()
        cluster.shutdown()
        return client_id

    def expire_leases(self, first_client_id):
        for pool in self.cluster.list_pools():
            with self.cluster.open_ioctx(pool) as ioctx:
                try:
                    keys = [key for key, _ in ioctx.get_xattrs("rbd_directory") if key.startswith(LEASE_PREFIX)]
                except rados.ObjectNotFound:
                    continue
                for key in keys:
                    lock = ["rados", "-c", self.config, "-p", pool, "lock", "info", "rbd_directory", key[len("lock.") :]]
                    lockers = json.loads(subprocess.check_output(lock))["lockers"]
                    if any(int(locker["name"].split(".")[1]) >= first_client_id for locker in lockers):
                        ioctx.rm_xattr("rbd_directory", key)


def main():
    admin = Admin(sys.argv[1])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        data = b""
        try:
            result = getattr(admin, method)(*arguments)
            if isinstance(result, bytes):
                data, result = result, None
            reply = {"result": result, "bytes": len(data)}
        except (rados.Error, rbd.Error, LookupError, OSError) as error:
            reply = {"error": repr(error)}
        sys.stdout.buffer.write(json.dumps(reply).encode() + b"\n" + data)
        sys.stdout.buffer.flush()


main()

//! Creates and stages volumes as ceph-csi does. This uses the real program if `CEPHCSI` names it, and otherwise
//! imitates ceph-csi with Ceph's own tools. The test `takeover::the_imitation_writes_what_ceph_csi_writes` compares the
//! two.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::Once;

use rustix::process::Signal;
use serde_json::json;

use super::csi::volume_capability::AccessType;
use super::csi::*;
use super::*;

pub struct CephCsi<'a> {
    lab: &'a Lab,
    pub program: Option<Driver>,
}

/// A volume or a snapshot, with its CSI ID, its RBD image and its volume context. A snapshot has an empty context.
#[derive(Clone)]
pub struct Made {
    pub id: String,
    pub image: String,
    pub context: BTreeMap<String, String>,
}

impl Made {
    pub fn static_volume(image: &str, cluster_id: &str, pool: &str) -> Self {
        let context = strings(&[("staticVolume", "true"), ("clusterID", cluster_id), ("pool", pool)]);
        Self { id: image.to_owned(), image: image.to_owned(), context }
    }

    pub fn uuid(&self) -> &str {
        &self.id[self.id.len() - 36..]
    }

    pub fn stage_request(&self, spot: &Spot, capability: &VolumeCapability) -> NodeStageVolumeRequest {
        NodeStageVolumeRequest { volume_context: self.context.clone(), ..stage_request(&self.id, spot, capability) }
    }

    pub fn as_source(&self) -> Option<VolumeContentSource> {
        use volume_content_source::{SnapshotSource, Type, VolumeSource};
        let source = if self.context.is_empty() {
            Type::Snapshot(SnapshotSource { snapshot_id: self.id.clone() })
        } else {
            Type::Volume(VolumeSource { volume_id: self.id.clone() })
        };
        Some(VolumeContentSource { r#type: Some(source) })
    }
}

impl<'a> CephCsi<'a> {
    /// Starts the real ceph-csi if it is available, and otherwise returns the imitation.
    pub fn best(lab: &'a Lab) -> Self {
        if Self::is_installed() { Self::real(lab).unwrap() } else { Self::imitation(lab) }
    }

    /// Returns whether the real ceph-csi is available, for tests that can also use the imitation. A missing program
    /// counts as one skip for all of those tests together.
    pub fn is_installed() -> bool {
        static REPORTED: Once = Once::new();
        let is_installed = optional_path("CEPHCSI").is_some();
        if !is_installed {
            let place = if in_guest() { "guest" } else { "host" };
            let name = format!("{place}: the real ceph-csi, in the tests that can do without it");
            REPORTED.call_once(|| skip_part(&name, "CEPHCSI is not set"));
        }
        is_installed
    }

    pub fn imitation(lab: &'a Lab) -> Self {
        Self { lab, program: None }
    }

    /// Starts the real ceph-csi. If the program is missing, this marks the test as skipped and returns `None`.
    pub fn real(lab: &'a Lab) -> Option<Self> {
        Self::real_within(lab, |command| command)
    }

    /// Starts the real ceph-csi with a command that `wrap` has changed, for example to run it as a pod.
    pub fn real_within(lab: &'a Lab, wrap: impl FnOnce(Command) -> Command) -> Option<Self> {
        let program = path_or_skip("CEPHCSI")?;
        let config = json!([{"clusterID": "east", "monitors": [lab.cluster.monitor("v1").replace("v1:", "")]}]);
        // ceph-csi reads and writes fixed paths under /etc, so on the host it gets a private overlay there. In the
        // guest it runs without one: the guest's files are thrown away, and the tests must see ceph-csi's mounts.
        let scratch = lab.path("etc").display().to_string();
        let cover = format!(
            "mkdir -p {scratch}; mount -t tmpfs none {scratch}; mkdir {scratch}/upper {scratch}/work
             mount -t overlay -o lowerdir=/etc,upperdir={scratch}/upper,workdir={scratch}/work none /etc"
        );
        let kms = lab.path("kms.json");
        let script = format!(
            "{}
             mkdir -p /etc/ceph-csi-config /etc/ceph-csi-encryption-kms-config /tmp/csi/keys
             [ ! -e {kms:?} ] || cp {kms:?} /etc/ceph-csi-encryption-kms-config/config.json
             echo '{config}' >/etc/ceph-csi-config/$$; mv /etc/ceph-csi-config/$$ /etc/ceph-csi-config/config.json; exec \"$@\"",
            if in_guest() { "" } else { &cover }
        );
        let mut command = Command::new(if in_guest() { "env" } else { "unshare" });
        command.args((!in_guest()).then_some("--mount")).args(["sh", "-ec", &script, "sh"]).arg(program);
        command.args([
            "--type=rbd",
            "--controllerserver",
            "--nodeid=old",
            "--drivername=rbd.csi.ceph.com",
            "--setmetadata",
            "--v=5",
        ]);
        command.envs(lab.environment.clone());
        command.args(in_guest().then_some("--nodeserver")).arg(format!("--instanceid={}", lab.instance));

        Some(Self { lab, program: Some(Driver::start(&lab.path(""), wrap(command))) })
    }

    pub fn secrets(&self) -> BTreeMap<String, String> {
        strings(&[
            ("userID", "csi"),
            ("userKey", &self.lab.cluster.file("userKey")),
            ("encryptionPassphrase", super::PASSPHRASE),
        ])
    }

    pub fn request(
        &self,
        name: &str,
        size: i64,
        parameters: &[(&str, &str)],
        source: Option<&Made>,
    ) -> CreateVolumeRequest {
        let owner = [
            ("csi.storage.k8s.io/pvc/name", name),
            ("csi.storage.k8s.io/pvc/namespace", "team"),
            ("csi.storage.k8s.io/pv/name", name),
        ];
        CreateVolumeRequest {
            secrets: self.secrets(),
            volume_content_source: source.and_then(Made::as_source),
            ..self.lab.request(name, size, &[&[("imageFeatures", "layering")], &owner[..], parameters].concat())
        }
    }

    pub fn volume(&self, name: &str, size: i64, parameters: &[(&str, &str)], source: Option<&Made>) -> Made {
        let request = self.request(name, size, parameters, source);
        if let Some(program) = &self.program {
            let Volume { volume_id: id, volume_context: context, .. } = program.create(request).unwrap();
            return Made { id, image: context["imageName"].clone(), context };
        }
        let (pool, mut context) = (&self.lab.pool, request.parameters);
        let mut made = self.reserve(context.get("volumeNamePrefix").map_or("csi-vol-", String::as_str));
        let image = &made.image;
        let clone = |from: &str, snapshot: &str| {
            format!(
                "{CLONE} {pool}/{from}@{snapshot} {pool}/{image}; rbd resize --no-progress -s {size}B {pool}/{image} || true"
            )
        };
        let make = match source {
            None => format!("rbd create --image-feature layering -s {size}B {pool}/{image}"),
            Some(snapshot) if snapshot.context.is_empty() => {
                let inherited = "csi.storage.k8s.io/volumesnapshot{/name,/namespace,content/name}";
                format!(
                    "{}; for key in {inherited}; do rbd image-meta remove {pool}/{image} $key; done",
                    clone(&snapshot.image, &snapshot.image)
                )
            }
            Some(volume) => {
                let temp = format!("{image}-temp");
                format!("{}; {}; {}", self.cut(&volume.image, &temp, image), self.unlabel(&temp), clone(&temp, image))
            }
        };
        let mut owner: BTreeMap<_, _> = context.extract_if(.., |key, _| key.starts_with("csi.storage")).collect();
        owner.insert(MOUNTER_KEY.to_owned(), context.get("mounter").map_or("rbd", String::as_str).to_owned());
        let mut values = vec![("volname", name), ("volume.owner", "team")];
        if context.get("encrypted").is_some_and(|value| value == "true") {
            values.extend([("volume.encryptKMS", "default"), ("volume.encryptionType", "block")]);
        }
        self.lab.sh(&format!(
            "{make}\n{}\n{}",
            self.label(image, &owner),
            self.journal("volume", name, &made, &values)
        ));
        context.extend(strings(&[("imageName", image), ("journalPool", pool)]));
        made.context = context;
        made
    }

    /// Removes the temporary snapshot that a clone was made from. Earlier releases of ceph-csi removed it after
    /// cloning, and every release removes it as the first step of deleting the clone.
    pub fn remove_temporary_snapshot(&self, clone: &Made) {
        self.lab.sh(&format!("rbd snap rm --no-progress {0}/{1}-temp@{1}", self.lab.pool, clone.image));
    }

    pub fn snapshot(&self, name: &str, volume: &Made) -> Made {
        let owner = strings(&[
            ("csi.storage.k8s.io/volumesnapshot/name", name),
            ("csi.storage.k8s.io/volumesnapshot/namespace", "team"),
            ("csi.storage.k8s.io/volumesnapshotcontent/name", name),
        ]);
        if let Some(program) = &self.program {
            let parameters = owner.into_iter().chain(strings(&[("clusterID", "east")])).collect();
            let request =
                CreateSnapshotRequest { parameters, secrets: self.secrets(), ..snapshot_request(name, &volume.id) };
            let id = program.call(request).unwrap().snapshot.unwrap().snapshot_id;
            return Made { image: format!("csi-snap-{}", &id[id.len() - 36..]), id, context: BTreeMap::new() };
        }
        let made = self.reserve("csi-snap-");
        let values = [("snapname", name), ("source", &volume.image), ("volume.owner", "team")];
        self.lab.sh(&format!(
            "{}\n{}\n{}\n{}",
            self.cut(&volume.image, &made.image, &made.image),
            self.unlabel(&made.image),
            self.label(&made.image, &owner),
            self.journal("snap", name, &made, &values)
        ));
        made
    }

    /// Creates a csi-addons volume group and returns its handle. The real ceph-csi does this if it is running.
    pub fn volume_group(&self, name: &str, volumes: &[&Made]) -> String {
        let pool = &self.lab.pool;
        if let Some(program) = &self.program {
            let request = addons::CreateVolumeGroupRequest {
                name: name.to_owned(),
                parameters: strings(&[("clusterID", "east"), ("pool", pool)]),
                volume_ids: volumes.iter().map(|volume| volume.id.clone()).collect(),
                secrets: self.secrets(),
            };
            return program.call(request).unwrap().volume_group.unwrap().volume_group_id;
        }
        let group = self.group(name, volumes.iter().map(|volume| (volume.id.as_str(), "")));
        let add = |volume: &&Made| format!("\nrbd group image add {pool}/{} {pool}/{}", group.image, volume.image);
        self.lab.sh(&format!("rbd group create {pool}/{}{}", group.image, volumes.iter().map(add).collect::<String>()));
        group.id
    }

    /// Takes a group snapshot, and returns the handles of the group and of its members. The real ceph-csi needs Ceph 19
    /// for group snapshots, so the imitation is used with an older Ceph.
    pub fn group_snapshot(&self, name: &str, volumes: &[&Made]) -> (String, Vec<String>) {
        let pool = &self.lab.pool;
        if let Some(program) = self.program.as_ref().filter(|_| ceph_has_new_keys()) {
            let request = CreateVolumeGroupSnapshotRequest {
                name: name.to_owned(),
                parameters: strings(&[("clusterID", "east"), ("pool", pool)]),
                source_volume_ids: volumes.iter().map(|volume| volume.id.clone()).collect(),
                secrets: self.secrets(),
            };
            let group = program.call(request).unwrap().group_snapshot.unwrap();
            return (
                group.group_snapshot_id.clone(),
                volumes.iter().map(|volume| member_of(&group, &volume.id).to_owned()).collect(),
            );
        }
        let members: Vec<_> =
            (0..).zip(volumes).map(|(index, volume)| self.snapshot(&format!("{name}-snap-{index}"), volume)).collect();
        let group = self.group(name, members.iter().map(|member| (member.id.as_str(), member.image.as_str())));
        for member in &members {
            self.lab.sh(&format!("rados -p {pool} setomapval csi.snap.{} csi.groupid {}", member.uuid(), group.id));
        }
        (group.id, members.into_iter().map(|member| member.id).collect())
    }

    fn group<'m>(&self, name: &str, members: impl Iterator<Item = (&'m str, &'m str)>) -> Made {
        let (made, Lab { pool, instance, .. }) = (self.reserve("csi-vol-group-"), self.lab);
        let (uuid, mut values) = (made.uuid(), strings(&members.collect::<Vec<_>>()));
        values.extend(strings(&[
            ("csi.volname", name),
            ("csi.groupname", &made.image),
            ("csi.creationtime", "2026-01-01T00:00:00Z"),
        ]));
        let set =
            |(key, value)| format!("printf %s '{value}' | rados -p {pool} setomapval csi.volume.group.{uuid} {key}\n");
        let keys: String = values.iter().map(set).collect();
        self.lab.sh(&format!("{keys}rados -p {pool} setomapval csi.groups.{instance} csi.volume.group.{name} {uuid}"));
        made
    }

    fn reserve(&self, prefix: &str) -> Made {
        let uuid = fs::read_to_string("/proc/sys/kernel/random/uuid").unwrap().trim().to_owned();
        let id = format!("0001-0004-east-{:016x}-{uuid}", self.lab.pool_number(&self.lab.pool));
        Made { id, image: format!("{prefix}{uuid}"), context: BTreeMap::new() }
    }

    /// Returns a script that clones the current state of `source` to `image`, and then creates the snapshot `snapshot`
    /// on the clone.
    fn cut(&self, source: &str, image: &str, snapshot: &str) -> String {
        let pool = &self.lab.pool;
        format!(
            "rbd snap create --no-progress {pool}/{source}@{image}
             {CLONE},deep-flatten {pool}/{source}@{image} {pool}/{image}
             rbd snap rm --no-progress {pool}/{source}@{image}
             rbd snap create --no-progress {pool}/{image}@{snapshot}"
        )
    }

    fn unlabel(&self, image: &str) -> String {
        format!(
            "for key in csi.storage.k8s.io/{{pvc/name,pvc/namespace,pv/name}} {MOUNTER_KEY}; do rbd image-meta remove {}/{image} $key; done",
            self.lab.pool
        )
    }

    fn label(&self, image: &str, owner: &BTreeMap<String, String>) -> String {
        owner
            .iter()
            .map(|(key, value)| format!("rbd image-meta set {}/{image} {key} {value}\n", self.lab.pool))
            .collect()
    }

    fn journal(&self, kind: &str, name: &str, made: &Made, values: &[(&str, &str)]) -> String {
        let Lab { pool, instance, .. } = self.lab;
        let (uuid, image) = (made.uuid(), &made.image);
        let id = format!("$(rados -p {pool} get rbd_id.{image} - | tail -c +5)");
        let values = [values, &[("imagename", image), ("imageid", &id)]].concat();
        let set =
            |(key, value): &(&str, &str)| format!("rados -p {pool} setomapval csi.{kind}.{uuid} csi.{key} {value}\n");
        format!(
            "{}rados -p {pool} setomapval csi.{kind}s.{instance} csi.{kind}.{name} {uuid}",
            values.iter().map(set).collect::<String>()
        )
    }

    /// Stages and publishes a new volume as ceph-csi does. This works only in the guest.
    pub fn bring_up(&self, volume: &Made, spot: &Spot, capability: &VolumeCapability) {
        if let Some(program) = &self.program {
            program
                .call(NodeStageVolumeRequest { secrets: self.secrets(), ..volume.stage_request(spot, capability) })
                .unwrap();
            let request = publish_request(&volume.id, spot, capability, false);
            program.call(NodePublishVolumeRequest { volume_context: volume.context.clone(), ..request }).unwrap();
            return;
        }
        let (Made { id, image, context }, pool) = (volume, &self.lab.pool);
        let is_nbd = context.get("mounter").is_some_and(|mounter| mounter == "rbd-nbd");
        let device = self.lab.sh(&if is_nbd {
            format!("rbd-nbd map {pool}/{image} --try-netlink --reattach-timeout=300 --io-timeout=0 --cookie={id} </dev/null 2>/dev/null")
        } else {
            format!("rbd device map -o noudev {pool}/{image}")
        });
        let is_encrypted = context.contains_key("encryptionKMSID");
        let [log_dir, strategy, nbd_device] =
            ["/var/log/ceph", "remove", &device].map(|value| if is_nbd { value } else { "" });
        let stash = json!({"Version": 3, "pool": pool, "radosNamespace": "", "image": image, "unmapOptions": "", "accessType": is_nbd,
            "encrypted": is_encrypted, "device": nbd_device, "logDir": log_dir, "logFileStrategy": strategy});
        fs::write(spot.staging.join("image-meta.json"), stash.to_string()).unwrap();
        let unlock = format!(
            "export DM_DISABLE_UDEV=1; run() {{ printf %s '{}' | cryptsetup -q --key-file=- \"$@\"; }}
             run luksFormat --pbkdf-memory=32768 --pbkdf-force-iterations=4 {device}
             run open --disable-keyring {device} luks-rbd-{id}; echo /dev/mapper/luks-rbd-{id}",
            super::PASSPHRASE
        );
        let device = if is_encrypted { shell(&unlock) } else { device.clone() };
        let (entry, target) = (spot.staging.join(id), &spot.target);
        shell(&match capability.access_type {
            Some(AccessType::Block(_)) => format!("touch {entry:?} {target:?}; mount --bind {device} {entry:?}"),
            _ => format!("mkdir {entry:?} {target:?}; mkfs.ext4 -q -Enodiscard {device}; mount {device} {entry:?}"),
        });
        shell(&format!("mount --bind {entry:?} {target:?}"));
    }

    pub fn stop(self) {
        self.program.iter().for_each(|program| _ = program.stop(Signal::KILL));
    }
}

const MOUNTER_KEY: &str = "csi.ceph.com/mounter";
const CLONE: &str = "rbd clone --rbd-default-clone-format 2 --image-feature layering";

//! StorageClass parameters and volume attributes, in ceph-csi's spelling.

mod encryption;
mod keys;
mod layout;
mod limits;
mod replication;
mod snapshot;
mod topology;

use std::collections::BTreeMap;
use std::time::Duration;

use encryption::EncryptionOptions;
pub use limits::Limits;
pub use replication::{GroupClass, ReplicationClass, fence_cluster};
pub use snapshot::SnapshotClass;
pub use topology::{Placement, Requirement, label_name};

use crate::ceph::{Features, Layout};
use crate::duration::duration;
use crate::error::{Result, bail, ensure, error};
use crate::host::filesystem::MkfsOptions;
use crate::host::mapping::{LogOptions, LogStrategy, MapOptions, Mounter, UnmapOptions};
use crate::id::{ClusterId, ImageName, NamePrefix, Namespace, PoolName, VolumeId};
use crate::legacy;

pub type Strings = BTreeMap<String, String>;

pub const OWNER_KEYS: [&str; 3] =
    ["csi.storage.k8s.io/pvc/name", "csi.storage.k8s.io/pvc/namespace", "csi.storage.k8s.io/pv/name"];

/// Parses the value of `key`, if it has one, and names the key in any error.
fn read<T>(strings: &Strings, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    strings
        .get(key)
        .map(|value| parse(value.trim()).map_err(|fault| fault.about(format_args!("parameter {key}"))))
        .transpose()
}

/// For the keys where ceph-csi takes an empty value as none.
fn read_unless_empty<T>(strings: &Strings, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    Ok(read(strings, key, |text| (!text.is_empty()).then(|| parse(text)).transpose())?.flatten())
}

fn require<T>(strings: &Strings, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    read(strings, key, parse)?.ok_or_else(|| error!(Invalid, "parameter {key} is required"))
}

fn subset(strings: &Strings, keep: impl Fn(&str) -> bool) -> Strings {
    strings.iter().filter(|(key, _)| keep(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

pub fn boolean(text: &str) -> Result<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => bail!(Invalid, "{text:?} is neither true nor false"),
    }
}

/// For a call that needs no other attribute.
pub fn asks_for_encryption(attributes: &Strings) -> Result<bool> {
    Ok(encryption::parse(attributes)?.is_some())
}

pub fn retention(strings: &Strings) -> Result<Option<Duration>> {
    read(strings, "retention", duration)
}

/// What the node needs to know.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct NodeOptions {
    pub mounter: Option<Mounter>,
    pub try_other_mounters: bool,
    pub map: MapOptions,
    pub unmap: UnmapOptions,
    pub mkfs: MkfsOptions,
    pub log: LogOptions,
    pub encryption: Option<EncryptionOptions>,
}

impl NodeOptions {
    fn parse(strings: &Strings) -> Result<Self> {
        Ok(Self {
            mounter: read_unless_empty(strings, "mounter", Mounter::parse)?,
            try_other_mounters: read_unless_empty(strings, "tryOtherMounters", boolean)?.unwrap_or(false),
            map: read(strings, "mapOptions", MapOptions::parse)?.unwrap_or_default(),
            unmap: read(strings, "unmapOptions", UnmapOptions::parse)?.unwrap_or_default(),
            mkfs: read(strings, "mkfsOptions", MkfsOptions::parse)?.unwrap_or_default(),
            encryption: encryption::parse(strings)?,
            log: LogOptions {
                directory: read_unless_empty(strings, "cephLogDir", LogOptions::parse_directory)?,
                strategy: read_unless_empty(strings, "cephLogStrategy", LogStrategy::parse)?,
            },
        })
    }
}

/// The parameters of CreateVolume.
#[derive(Clone, Debug)]
pub struct Class {
    pub cluster: ClusterId,
    /// Every pool that a volume of this class may be in.
    pub placements: Vec<Placement>,
    pub prefix: NamePrefix,
    layout: Layout,
    pub limits: Limits,
    pub node: NodeOptions,
    namespace: Option<Namespace>,
    /// The names of the claim, for the image's metadata.
    pub owner: Strings,
    /// The parameters that go into the record, as they were given.
    kept: Strings,
}

impl Class {
    pub fn parse(strings: &Strings) -> Result<Self> {
        keys::check(strings, &[&limits::names()[..], &[topology::KEY.to_owned()]].concat())?;
        let (cluster, layout) = (require(strings, "clusterID", ClusterId::new)?, layout::parse(strings)?);
        retention(strings)?;
        encryption::parse_for_class(strings)?;
        let mut placements = read(strings, topology::KEY, topology::parse)?.unwrap_or_default();
        if placements.is_empty() || strings.contains_key("pool") {
            placements.push(Placement::anywhere(require(strings, "pool", PoolName::new)?, layout.data_pool.clone()));
        }
        Ok(Self {
            cluster,
            placements,
            prefix: read(strings, "volumeNamePrefix", NamePrefix::new)?.unwrap_or_default(),
            layout,
            limits: Limits::pick(strings)?,
            node: NodeOptions::parse(strings)?,
            namespace: read(strings, "radosNamespace", Namespace::new)?,
            owner: subset(strings, |key| OWNER_KEYS.contains(&key)),
            kept: subset(strings, |key| keys::KEPT.contains(&key) || encryption::KEYS.contains(&key)),
        })
    }

    pub fn object_size(&self) -> Option<u64> {
        self.layout.object_size
    }

    pub fn layout_in(&self, placement: &Placement) -> Layout {
        Layout { data_pool: placement.data_pool.clone(), ..self.layout.clone() }
    }

    /// The parameters for the record.
    pub fn kept_in(&self, placement: &Placement) -> Strings {
        let mut kept = subset(&self.kept, |key| key != "dataPool");
        kept.extend(placement.data_pool.iter().map(|pool| ("dataPool".to_owned(), pool.to_string())));
        kept
    }

    /// Whether a record's parameters mean the same as these, however they are spelled.
    pub fn matches(&self, placement: &Placement, kept: &Strings) -> bool {
        layout::parse(kept) == Ok(self.layout_in(placement))
            && NodeOptions::parse(kept).as_ref() == Ok(&self.node)
            && retention(kept) == retention(&self.kept)
    }

    pub fn check_namespace(&self, configured: &Namespace) -> Result<()> {
        check_namespace(self.namespace.as_ref(), configured)
    }

    pub fn check_mounter(&self, default: Mounter) -> Result<()> {
        let journaling = self.layout.features.is_some_and(|features| features.contains(Features::JOURNALING));
        let only_krbd = self.node.mounter.unwrap_or(default) == Mounter::Krbd && !self.node.try_other_mounters;
        ensure!(
            !(journaling && only_krbd),
            Invalid,
            "krbd cannot map an image with journaling; set mounter to rbd-nbd"
        );
        Ok(())
    }
}

/// The attributes of a PersistentVolume. A volume of ours needs none.
#[derive(Clone, Debug)]
pub struct Context(Strings);

impl Context {
    pub fn parse(handle: &str, mut strings: Strings) -> Result<Self> {
        // ceph-csi copied the whole class into the attributes, which cannot be edited.
        if let Ok(Some(handle)) = legacy::Handle::parse(handle) {
            strings
                .retain(|key, _| keys::INHERITED.contains(&key.as_str()) || encryption::KEYS.contains(&key.as_str()));
            // Kubernetes marks all in-tree volumes as static, also those whose handles name their images.
            if handle
                .in_tree_image()
                .is_some_and(|image| strings.get("imageName").is_none_or(|name| name == image.as_str()))
            {
                strings.remove("staticVolume");
            }
        }

        if let Some(key) = limits::names().iter().find(|name| strings.contains_key(*name)) {
            bail!(Invalid, "{key} cannot be a volume attribute; give it to CreateVolume or ControllerModifyVolume");
        }
        keys::check(&strings, &keys::CONTEXT_ONLY.map(str::to_owned))?;
        layout::parse(&strings)?;
        NodeOptions::parse(&strings)?;
        Ok(Self(strings))
    }

    pub fn image_name(&self) -> Option<&str> {
        self.0.get("imageName").map(|name| name.trim())
    }

    /// The cluster and pool, if the attributes declare a static volume.
    pub fn static_location(&self) -> Result<Option<(ClusterId, PoolName)>> {
        if read(&self.0, "staticVolume", boolean)? != Some(true) {
            return Ok(None);
        }
        Ok(Some((require(&self.0, "clusterID", ClusterId::new)?, require(&self.0, "pool", PoolName::new)?)))
    }

    pub fn check_namespace(&self, configured: &Namespace) -> Result<()> {
        check_namespace(read(&self.0, "radosNamespace", Namespace::new)?.as_ref(), configured)
    }

    /// The attribute that places the volume somewhere else, if there is one.
    pub fn contradiction(&self, id: &VolumeId, pool: &str, image: &ImageName) -> Option<String> {
        let is_wrong = |(key, value): &(&String, &String)| match key.as_str() {
            "clusterID" => *value != id.cluster.as_str(),
            "pool" => *value != pool && !id.token.matches_pool(value),
            "imageName" => *value != image.as_str(),
            _ => false,
        };
        self.0.iter().find(is_wrong).map(|(key, value)| format!("its {key} is not {value:?}"))
    }

    /// The attributes win over the record, so that an operator can change them in the PV.
    pub fn node_options(&self, recorded: Option<&Strings>) -> Result<NodeOptions> {
        let pairs = recorded.into_iter().flatten().chain(&self.0);
        NodeOptions::parse(&pairs.map(|(key, value)| (key.clone(), value.clone())).collect())
    }
}

fn check_namespace(given: Option<&Namespace>, configured: &Namespace) -> Result<()> {
    ensure!(
        given.is_none_or(|given| given == configured),
        Invalid,
        "parameter radosNamespace cannot choose a namespace, and this clusterID's is {:?}; \
         use a clusterID whose config entry has the right rbd.radosNamespace",
        configured.as_str()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::error::Kind;
    use crate::testing::{seeded, strings};

    fn class(extra: &[(&str, &str)]) -> Result<Class> {
        Class::parse(&strings(&[&[("clusterID", "a"), ("pool", "p")], extra].concat()))
    }

    #[test]
    fn a_typical_rook_class_is_accepted() {
        let class = class(&[
            ("imageFormat", "2"),
            ("imageFeatures", "layering, exclusive-lock"),
            ("encrypted", "false"),
            ("mounter", ""),
            ("csi.storage.k8s.io/pvc/name", "data"),
            ("team", "storage"),
        ])
        .unwrap();
        assert_eq!(class.layout.features, Some(Features(5)));
        assert_eq!(class.owner, strings(&[("csi.storage.k8s.io/pvc/name", "data")]));
        assert!(class.matches(&class.placements[0], &strings(&[("imageFeatures", "exclusive-lock,layering")])));
        assert!(!class.matches(&class.placements[0], &strings(&[("imageFeatures", "layering")])));
    }

    #[test]
    fn each_refusal_says_what_to_change() {
        for (key, value, advice) in [
            ("clusterId", "a", "\"clusterID\""),
            ("image_features", "layering", "\"imageFeatures\""),
            ("datapol", "x", "\"dataPool\""),
            ("encrpyted", "true", "\"encrypted\""),
            ("topologyConstrainedPools", "{}", "list"),
            ("cephLogDir", "x", "absolute"),
            ("encryptionKMSID", "x", "needs parameter encrypted"),
            ("baseIOPS", "1", "\"baseIops\""),
            ("imageFormat", "1", "must be 2"),
            ("pool", "", "must not be empty"),
            ("imageFeatures", "", "layering"),
            ("imageFeatures", "object-map", "needs exclusive-lock"),
            ("objectSize", "5000", "power of two"),
            ("objectSize", "4M", "digits"),
            ("stripeUnit", "4096", "stripeCount"),
            ("mounter", "krbd", "rbd, rbd-nbd or rbd-fuse"),
            ("tryOtherMounters", "yes", "neither true nor false"),
            ("volumeNamePrefix", "a@b", "'@'"),
        ] {
            let error = class(&[(key, value)]).unwrap_err();
            assert!(error.kind == Kind::Invalid && error.message.contains(advice), "{key}={value}: {error}");
        }
    }

    #[test]
    fn attributes_override_the_record() {
        let context = Context::parse("disk", strings(&[("mounter", "rbd-nbd")])).unwrap();
        let options = context.node_options(Some(&strings(&[("mounter", "rbd"), ("tryOtherMounters", "1")]))).unwrap();
        assert_eq!((options.mounter, options.try_other_mounters), (Some(Mounter::Nbd), true));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_dropped_letter_never_loses_a_setting(key in prop::sample::select(&keys::KEPT[..]), at: prop::sample::Index) {
            let mut typo = key.to_owned();
            typo.remove(at.index(key.len()));
            prop_assert!(class(&[(&typo, "x")]).unwrap_err().message.contains("the spelling is"));
        }

        #[test]
        fn an_accepted_class_matches_its_own_record(key in prop::sample::select(&keys::KEPT[..]), value in "[0-9]{0,20}|.{0,12}|4096|rbd") {
            match class(&[(key, &value)]) {
                Ok(class) => prop_assert!(class.matches(&class.placements[0], &class.kept)),
                Err(error) => prop_assert_eq!(error.kind, Kind::Invalid),
            }
        }
    }
}

//! A volume's attributes, as a PV or a Nomad volume carries them to the node.

use super::node_options::NodeOptions;
use super::{Strings, boolean, check_namespace, encryption, keys, layout, limits, read, require, subset};
use crate::error::{Result, bail};
use crate::id::{ClusterId, Handle, ImageName, Namespace, PoolName, VolumeId};

/// The attributes of a PersistentVolume. A volume of ours needs none.
#[derive(Clone, Debug)]
pub struct Context(Strings);

impl Context {
    pub fn parse(handle: &str, mut strings: Strings) -> Result<Self> {
        // ceph-csi copied the whole class into the attributes, which cannot be edited.
        if let Ok(Some(handle)) = Handle::parse(handle) {
            strings
                .retain(|key, _| keys::INHERITED.contains(&key.as_str()) || encryption::KEYS.contains(&key.as_str()));
            // It takes the default for a value of these that it does not know.
            for (key, default) in [("mounter", "rbd"), ("tryOtherMounters", "false"), ("cephLogStrategy", "remove")] {
                if NodeOptions::parse(&subset(&strings, |other| other == key)).is_err() {
                    strings.insert(key.to_owned(), default.to_owned());
                }
            }
            // It passes over the options of LUKS unless there is a cipher, and an existing header needs none.
            if !strings.contains_key("encryptionCipher") || encryption::parse_cipher(&strings).is_err() {
                strings.retain(|key, _| !encryption::CIPHER_KEYS.contains(&key.as_str()));
            }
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
        keys::check_attributes(&strings)?;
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
    pub fn contradiction(&self, id: &VolumeId, cluster: &ClusterId, pool: &str, image: &ImageName) -> Option<String> {
        let is_wrong = |(key, value): &(&String, &String)| match key.as_str() {
            "clusterID" => *value != id.cluster.as_str() && *value != cluster.as_str(),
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

//! Tries the classes of an installation as a create would, and makes nothing.

use serde_json::Value;

use super::check::Survey;
use crate::commands::kubernetes::objects::{Objects, list_of, name_of, strings_of, text_of};
use crate::config::Secrets;
use crate::error::{Result, ensure, error};
use crate::finding::Finding;
use crate::host::filesystem::Filesystem;
use crate::host::mapping::Mounter;
use crate::host::mount::MountOptions;
use crate::id::{ImageName, VolumeId};
use crate::params::{Class, Limits, SnapshotClass};
use crate::session::Backend;

pub fn check_classes(backend: &Backend, objects: &Objects, driver: &str, mounter: Mounter, survey: &mut Survey) {
    let mut check = |kind: &str, try_class: &dyn Fn(&Value) -> Result<()>| {
        for class in objects.classes(kind, driver) {
            survey.classes += 1;
            let refusal = try_class(class).err();
            survey
                .findings
                .extend(refusal.map(|refusal| Finding::blocker(format!("{kind} {}", name_of(class)), refusal)));
        }
    };
    let parameters = |class: &Value| strings_of(&class["parameters"]);
    check("StorageClass", &|class| try_storage_class(backend, class, mounter));
    check("VolumeAttributesClass", &|class| Limits::parse(&parameters(class)).map(drop));
    check("VolumeSnapshotClass", &|class| SnapshotClass::for_snapshot(&parameters(class)).map(drop));
    check("VolumeGroupSnapshotClass", &|class| SnapshotClass::for_group(&parameters(class)).map(drop));
    survey.findings.sort();
}

fn try_storage_class(backend: &Backend, object: &Value, mounter: Mounter) -> Result<()> {
    let parameters = strings_of(&object["parameters"]);
    let class = Class::parse(&parameters)?;
    class.check_mounter(mounter)?;
    VolumeId::fit_name(&class.cluster, ImageName::derive(&class.prefix, &backend.instance, ""))?;
    let fs_type = ["csi.storage.k8s.io/fstype", "fstype", "fsType"].iter().find_map(|key| parameters.get(*key));
    class.node.mkfs.check(filesystem_named(fs_type.map_or("", String::as_str))?)?;
    MountOptions::parse(&Vec::from_iter(list_of(&object["mountOptions"]).iter().map(|word| text_of(word).to_owned())))?;
    class.node.encryption.iter().try_for_each(|encryption| backend.kms.check(&encryption.kms))?;
    let session = backend.connect(&class.cluster, &Secrets::default())?;
    class.check_namespace(&session.access.cluster.namespace)?;
    for pool in class.placements.iter().flat_map(|placement| placement.data_pool.iter().chain([&placement.pool])) {
        ensure!(session.pool(pool)?.is_some(), Precondition, "pool \"{pool}\" does not exist");
    }
    Ok(())
}

pub fn filesystem_named(fs_type: &str) -> Result<Filesystem> {
    let found = if fs_type.is_empty() { Some(Filesystem::default()) } else { Filesystem::named(fs_type) };
    found.ok_or_else(|| error!(Invalid, "fsType {fs_type} is not served; only ext3, ext4 and xfs are"))
}

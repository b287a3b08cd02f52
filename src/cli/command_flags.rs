//! The names, arguments and flags of the operator's commands.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};

use super::output::Output;
use crate::commands::{ImageReference, VolumeName};
use crate::error::{Result, error};
use crate::id::{ClusterId, ImageName, PoolName, VolumeId};
use crate::params::AccessMode;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Describe a volume, or decode any ID
    Inspect {
        #[arg(value_name = "VOLUME")]
        id: String,
        #[command(flatten)]
        output: OutputFlag,
    },
    /// List volumes, with their claims, space, nodes and images
    Volumes(ListingFlags),
    /// List snapshots, with their names and space
    Snapshots(SnapshotListingFlags),
    /// Sum up the space by namespace and by pool
    Usage {
        #[command(flatten)]
        scope: ScopeFlags,
        #[command(flatten)]
        output: OutputFlag,
    },
    /// Take an idle volume back to a snapshot, in place
    Revert(RevertFlags),
    /// Move a volume with its snapshots to another pool or cluster, under the same IDs
    Move(MoveFlags),
    /// Free a clone from its parent
    Flatten {
        #[command(flatten)]
        subject: VolumeArgument,
        /// Change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Look for trouble, and say what to do about it
    Doctor {
        #[command(flatten)]
        check: CheckFlags,
        /// Also write what a bug report needs into this new file, or - for standard output; it holds no key and no whole ID
        #[arg(long, value_name = "FILE")]
        bundle: Option<PathBuf>,
    },
    /// Report what of a ceph-csi installation this driver cannot serve
    TakeoverCheck(CheckFlags),
    /// Write the files that replace a running ceph-csi, and print the steps
    Takeover(TakeoverFlags),
    /// Make this driver's volumes and snapshots ceph-csi's, and print their new objects
    HandBack(HandBackFlags),
    /// Print an orchestrator's objects for the volumes and snapshots in the pools
    Recover(RecoveryFlags),
    /// Make an existing image a volume
    Import(Box<ImportFlags>),
    /// Bring back a deleted volume that has been retained
    Undelete(VolumeArgument),
    /// Free a retained volume and remove its keys now; this cannot be undone
    Purge {
        #[command(flatten)]
        subject: VolumeArgument,
        /// Change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Take volumes from nodes that the orchestrator has forgotten, and fence those nodes' clients
    Release(ReleaseFlags),
    /// Have the next staging snapshot a volume, and repair its filesystem by force
    Repair {
        #[command(flatten)]
        subject: VolumeArgument,
        /// Withdraw the request
        #[arg(long)]
        cancel: bool,
    },
    /// Run Ceph's rbd program with the driver's config and key, as in `rbd-csi rbd -- ls POOL`
    Rbd {
        /// The clusterID [default: the config's only one]
        #[arg(long, value_name = "ID", value_parser = ClusterId::new)]
        cluster: Option<ClusterId>,
        /// Read one more argument from standard input, to keep it off the command line of `kubectl exec`
        #[arg(long)]
        last_argument_from_stdin: bool,
        /// The arguments for rbd
        #[arg(last = true, required = true, value_name = "ARGUMENT")]
        arguments: Vec<OsString>,
    },
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
}

impl Command {
    /// Returns true if the command promises to change nothing, so that it must not even finish an interrupted move.
    pub fn is_read_only(&self) -> bool {
        match self {
            Self::Inspect { .. } | Self::Doctor { .. } | Self::TakeoverCheck(_) => true,
            Self::Takeover(_) | Self::Completion { .. } => true,
            Self::Flatten { dry_run, .. } | Self::Purge { dry_run, .. } => *dry_run,
            Self::Revert(flags) => flags.dry_run,
            Self::Move(flags) => flags.dry_run,
            Self::HandBack(flags) => flags.dry_run,
            Self::Import(flags) => flags.dry_run,
            // A listing must be complete, and neither image of an unfinished move counts as the volume.
            Self::Volumes(_) | Self::Snapshots(_) | Self::Usage { .. } | Self::Recover(_) => false,
            Self::Undelete(_) | Self::Release(_) | Self::Repair { .. } | Self::Rbd { .. } => false,
        }
    }
}

#[derive(Args, Debug)]
pub struct VolumeArgument {
    /// Its ID, NAMESPACE/CLAIM, or the name of its PV or its image
    #[arg(value_name = "VOLUME", value_parser = VolumeName::parse)]
    pub id: VolumeName,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct ReleaseFlags {
    /// Only this volume [default: all of this orchestrator's]
    #[arg(value_name = "VOLUME", value_parser = VolumeName::parse, conflicts_with = "ScopeFlags")]
    pub id: Option<VolumeName>,
    /// Can be repeated
    #[arg(long, value_name = "NAME", required_unless_present = "all_nodes")]
    pub node: Vec<String>,
    /// Every node, when the orchestrator's whole cluster is lost
    #[arg(long, conflicts_with = "node")]
    pub all_nodes: bool,
    /// Also if a node is using a volume, whose I/O then fails
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub scope: ScopeFlags,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct ListingFlags {
    #[command(flatten)]
    pub scope: ScopeFlags,
    /// Only those of this claim
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pub claim: Option<String>,
    /// Only those of this Kubernetes namespace
    #[arg(long, short = 'n', value_name = "NAME")]
    pub namespace: Option<String>,
    /// Only the one with this image
    #[arg(long, value_name = "[POOL/]NAME")]
    pub image: Option<String>,
    /// Only those that this node has
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Do not measure, which takes long for images without fast-diff
    #[arg(long)]
    pub no_space: bool,
    /// Those that can be undeleted, instead of the live ones
    #[arg(long)]
    pub deleted: bool,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct SnapshotListingFlags {
    /// Only this volume's
    #[arg(value_name = "VOLUME", value_parser = VolumeName::parse)]
    pub volume: Option<VolumeName>,
    #[command(flatten)]
    pub scope: ScopeFlags,
    /// Only those of this Kubernetes namespace
    #[arg(long, short = 'n', value_name = "NAME")]
    pub namespace: Option<String>,
    /// Do not measure, which takes long for images without fast-diff
    #[arg(long)]
    pub no_space: bool,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct RevertFlags {
    #[command(flatten)]
    pub subject: VolumeArgument,
    /// Its ID, [NAMESPACE/]NAME, or the name of its VolumeSnapshotContent or its RBD snapshot
    #[arg(long, value_name = "SNAPSHOT", required_unless_present = "forget")]
    pub to: Option<String>,
    /// Instead, remove the snapshots that would undo its reverts
    #[arg(long, conflicts_with = "to")]
    pub forget: bool,
    /// Change nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args, Debug)]
#[command(group = ArgGroup::new("what").required(true), group = ArgGroup::new("where").required(true).multiple(true))]
pub struct MoveFlags {
    /// Its ID, NAMESPACE/CLAIM, or the name of its PV or its image
    #[arg(value_name = "VOLUME", value_parser = VolumeName::parse, group = "what")]
    pub volume: Option<VolumeName>,
    /// Instead, all that has its image or its data in this pool
    #[arg(long, value_name = "NAME", value_parser = PoolName::new, group = "what")]
    pub from_pool: Option<PoolName>,
    /// That pool's clusterID [default: the config's only one]
    #[arg(long, value_name = "ID", value_parser = ClusterId::new, conflicts_with = "volume")]
    pub from_cluster: Option<ClusterId>,
    /// Take that pool's volumes that carry no cluster's name: alone, or with those of --clustername
    #[arg(long, conflicts_with = "volume")]
    pub unnamed: bool,
    /// The new pool [default: one of the same name]
    #[arg(long, value_name = "NAME", value_parser = PoolName::new, group = "where")]
    pub pool: Option<PoolName>,
    /// The new pool for the data [default: the pool itself]
    #[arg(long, value_name = "NAME", value_parser = PoolName::new, group = "where")]
    pub data_pool: Option<PoolName>,
    /// The new clusterID [default: the same]
    #[arg(long, value_name = "ID", value_parser = ClusterId::new, group = "where")]
    pub cluster: Option<ClusterId>,
    /// If it is in use, keep the copy up to date, and change over in the first moment that it is idle
    #[arg(long)]
    pub wait: bool,
    /// Give up a move that has not changed over, and remove its copy
    #[arg(long, group = "where", conflicts_with_all = ["from_pool", "pool", "data_pool", "cluster", "wait"])]
    pub cancel: bool,
    /// Change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct CheckFlags {
    #[command(flatten)]
    pub scope: ScopeFlags,
    /// Also check these: the output of `kubectl get pv,storageclasses -o json`, or - for standard input
    #[arg(long, visible_alias = "objects", value_name = "FILE")]
    pub pvs: Option<PathBuf>,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct TakeoverFlags {
    /// The output of `kubectl get … --all-namespaces -o json`, as in docs/takeover.md, or - for standard input
    #[arg(long, value_name = "FILE")]
    pub objects: PathBuf,
    /// This driver's image
    #[arg(long, value_name = "REPOSITORY:TAG", value_parser = ImageReference::parse)]
    pub image: ImageReference,
    /// This driver's chart, as Helm is to find it
    #[arg(long, value_name = "CHART", default_value = "deploy/helm/rbd-csi")]
    pub chart: String,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct HandBackFlags {
    #[command(flatten)]
    pub scope: ScopeFlags,
    /// Change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Hand back only these, and print their replacements: the output of `kubectl get pv,volumesnapshotcontents,volumesnapshots -A -o json`, or -
    /// [default: all objects, as `recover` prints them]
    #[arg(long, value_name = "FILE")]
    pub objects: Option<PathBuf>,
    /// The Secret with the Ceph user, for objects that name none
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced)]
    pub secret: Option<(String, String)>,
    /// The class for PVs and claims, without --objects
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true, conflicts_with = "objects")]
    pub storage_class: String,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct RecoveryFlags {
    #[command(flatten)]
    pub scope: ScopeFlags,
    /// Only this volume, or the snapshot with this ID; can be repeated
    #[arg(long, value_name = "VOLUME")]
    pub id: Vec<String>,
    /// Print that one volume for this claim, in the place of its own
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced, requires = "id", conflicts_with = "nomad")]
    pub claim: Option<(String, String)>,
    /// The class for PVs and claims; growth needs one
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub storage_class: String,
    /// The Secret with the Ceph user, where the driver has no --credentials
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced)]
    pub secret: Option<(String, String)>,
    /// Write a Nomad volume spec for each volume into this directory instead, or with - print the specs as JSON
    #[arg(long, value_name = "DIR", conflicts_with_all = ["storage_class", "secret"])]
    pub nomad: Option<PathBuf>,
    /// Nomad's ID of the plugin
    #[arg(long, value_name = "ID", default_value = "rbd", requires = "nomad")]
    pub plugin_id: String,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct ImportFlags {
    #[arg(value_name = "POOL/IMAGE", value_parser = image)]
    pub image: (PoolName, ImageName),
    /// Its clusterID, which also gives its RADOS namespace [default: the config's only one]
    #[arg(long, value_name = "ID", value_parser = ClusterId::new)]
    pub cluster: Option<ClusterId>,
    /// The ID that it had before it lost its record, its name or its pool
    #[arg(long, value_parser = |text: &str| VolumeId::try_from(text.to_owned()))]
    pub id: Option<VolumeId>,
    /// The claim that `recover` is to print for it
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced)]
    pub claim: Option<(String, String)>,
    /// It is a raw block volume, even if it holds a filesystem
    #[arg(long)]
    pub block: bool,
    /// As in a claim; can be repeated [default: its source's, or ReadWriteOnce]
    #[arg(long, value_name = "MODE", value_parser = access_mode)]
    pub access_mode: Vec<AccessMode>,
    /// A class's parameter, such as retention=7d; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    pub parameter: Vec<(String, String)>,
    /// The KMS entry that has the key of its LUKS header
    #[arg(long, value_name = "ENTRY", group = "luks")]
    pub kms: Option<String>,
    /// That key's name [default: the ID]
    #[arg(long, value_name = "NAME", requires = "kms")]
    pub key: Option<String>,
    /// The volume, live or retained, whose key opens its LUKS header
    #[arg(long, value_name = "VOLUME", value_parser = VolumeName::parse, group = "luks")]
    pub keys_of: Option<VolumeName>,
    /// Its LUKS header is the workload's own, so it is served as it is, as raw block
    #[arg(long, group = "luks")]
    pub workload_luks: bool,
    /// Import a copy even though its source was being written while it was made, so that its data may be corrupt
    #[arg(long)]
    pub force: bool,
    /// Make an imported volume a plain image again
    #[arg(long, conflicts_with_all = ["id", "claim", "block", "access_mode", "parameter", "luks", "force"])]
    pub undo: bool,
    /// Change nothing. An ID that is new differs in the real run
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug, Default)]
pub struct ScopeFlags {
    /// Look only at this clusterID; can be repeated
    #[arg(long, value_name = "ID", value_parser = ClusterId::new)]
    pub cluster: Vec<ClusterId>,
    /// Look only at this pool; can be repeated
    #[arg(long, value_name = "NAME", value_parser = PoolName::new)]
    pub pool: Vec<PoolName>,
    /// Take the volumes that carry no cluster's name: alone, or with those of --clustername
    #[arg(long)]
    pub unnamed: bool,
}

#[derive(Args, Debug)]
pub struct OutputFlag {
    /// The form of the result
    #[arg(long = "output", short = 'o', value_name = "FORM", default_value = "table")]
    pub form: Output,
}

fn access_mode(text: &str) -> Result<AccessMode> {
    match text {
        "ReadWriteOncePod" => Ok(AccessMode::OneWorkload),
        "ReadWriteOnce" => Ok(AccessMode::OneNode),
        "ReadOnlyMany" => Ok(AccessMode::Readers),
        "ReadWriteMany" => Ok(AccessMode::Shared),
        _ => Err(error!(Invalid, "expected ReadWriteOnce, ReadWriteOncePod, ReadOnlyMany or ReadWriteMany")),
    }
}

fn pair(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').ok_or_else(|| error!(Invalid, "expected KEY=VALUE"))?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Parses the `NAMESPACE/NAME` of a Kubernetes object.
fn namespaced(text: &str) -> Result<(String, String)> {
    let is_name = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c))
    };
    match text.split_once('/') {
        Some((namespace, name)) if is_name(namespace) && is_name(name) => Ok((namespace.to_owned(), name.to_owned())),
        _ => Err(error!(Invalid, "expected NAMESPACE/NAME")),
    }
}

fn image(text: &str) -> Result<(PoolName, ImageName)> {
    let (pool, image) = text.split_once('/').ok_or_else(|| error!(Invalid, "expected POOL/IMAGE"))?;
    Ok((PoolName::new(pool)?, ImageName::new(image)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_listed_in_the_manual() {
        let manual = include_str!("../../docs/operations.md");
        for command in Command::augment_subcommands(clap::Command::new("rbd-csi")).get_subcommands() {
            assert!(manual.contains(&format!("\n| `{}", command.get_name())), "{}", command.get_name());
        }
    }
}

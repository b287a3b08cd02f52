//! The operator's commands, as they are typed.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::output::Output;
use crate::error::{Result, error};
use crate::id::{ClusterId, ImageName, PoolName, VolumeId};
use crate::legacy::VolumeRef;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Decode an ID and, with a config, describe its volume
    Inspect {
        id: String,
        #[command(flatten)]
        output: OutputFlag,
    },
    /// List volumes, with their claims and images
    Volumes(Listing),
    /// Look for trouble, and say what to do about it
    Doctor(Check),
    /// Report what of a ceph-csi installation this driver cannot serve
    TakeoverCheck(Check),
    /// Print an orchestrator's objects for the volumes and snapshots in the pools
    Recover(Recovery),
    /// Make an existing image a volume
    Import(Import),
    /// Bring back a deleted volume that has been retained
    Undelete(Subject),
    /// Take a volume from a node that the orchestrator has forgotten, and fence that node's client
    Release {
        #[command(flatten)]
        subject: Subject,
        #[arg(long, value_name = "NAME")]
        node: String,
    },
    /// Have the next staging snapshot a volume, and repair its filesystem by force
    Repair {
        #[command(flatten)]
        subject: Subject,
        /// Withdraw the request
        #[arg(long)]
        cancel: bool,
    },
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
}

#[derive(Args, Debug)]
pub struct Subject {
    #[arg(value_parser = volume)]
    pub id: VolumeRef,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct Listing {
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
    /// Those that can be undeleted, instead of the live ones
    #[arg(long)]
    pub deleted: bool,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct Check {
    #[command(flatten)]
    pub scope: ScopeFlags,
    /// Also check these: the output of `kubectl get pv -o json`, or - for standard input
    #[arg(long, value_name = "FILE")]
    pub pvs: Option<PathBuf>,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct Recovery {
    #[command(flatten)]
    pub scope: ScopeFlags,
    /// Only this volume or snapshot; can be repeated
    #[arg(long, value_name = "ID")]
    pub id: Vec<String>,
    /// The class for PVs and claims; growth needs one
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub storage_class: String,
    /// The Secret with the Ceph user, where the driver has no --credentials
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced)]
    pub secret: Option<(String, String)>,
    /// Write a Nomad volume spec for each volume into this directory instead
    #[arg(long, value_name = "DIR", conflicts_with_all = ["storage_class", "secret"])]
    pub nomad: Option<PathBuf>,
    /// Nomad's ID of the plugin
    #[arg(long, value_name = "ID", default_value = "rbd-csi", requires = "nomad")]
    pub plugin_id: String,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct Import {
    #[arg(value_name = "POOL/IMAGE", value_parser = image)]
    pub image: (PoolName, ImageName),
    /// Its clusterID, which also gives its RADOS namespace [default: the config's only one]
    #[arg(long, value_name = "ID", value_parser = ClusterId::new)]
    pub cluster: Option<ClusterId>,
    /// The ID that it had before it lost its record
    #[arg(long, value_parser = |text: &str| VolumeId::try_from(text.to_owned()))]
    pub id: Option<VolumeId>,
    /// The claim that `recover` is to print for it
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced)]
    pub claim: Option<(String, String)>,
    /// It is a raw block volume, even if it holds a filesystem
    #[arg(long)]
    pub block: bool,
    #[command(flatten)]
    pub output: OutputFlag,
}

#[derive(Args, Debug)]
pub struct ScopeFlags {
    /// Look only at this clusterID; can be repeated
    #[arg(long, value_name = "ID", value_parser = ClusterId::new)]
    pub cluster: Vec<ClusterId>,
    /// Look only at this pool; can be repeated
    #[arg(long, value_name = "NAME", value_parser = PoolName::new)]
    pub pool: Vec<PoolName>,
}

#[derive(Args, Debug)]
pub struct OutputFlag {
    /// The form of the result
    #[arg(long = "output", short = 'o', value_name = "FORM", default_value = "table")]
    pub form: Output,
}

fn volume(text: &str) -> Result<VolumeRef> {
    VolumeRef::parse(text.trim())?.ok_or_else(|| error!(Invalid, "it is no volume ID; it may be cut short or mistyped"))
}

fn namespaced(text: &str) -> Result<(String, String)> {
    let is_name = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c))
    };
    let parts = text.split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name));
    parts
        .map(|(namespace, name)| (namespace.to_owned(), name.to_owned()))
        .ok_or_else(|| error!(Invalid, "expected NAMESPACE/NAME"))
}

fn image(text: &str) -> Result<(PoolName, ImageName)> {
    let (pool, image) = text.split_once('/').ok_or_else(|| error!(Invalid, "expected POOL/IMAGE"))?;
    Ok((PoolName::new(pool)?, ImageName::new(image)?))
}

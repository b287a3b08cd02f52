//! The driver's flags. Most are the same as ceph-csi's, and a few exist only in this driver.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use clap::{ArgAction, Args, Parser, ValueEnum};

use super::command_flags::Command;
use super::logging::LogFlags;
use crate::ceph::library_version;
use crate::config::{Config, OwnCredentials};
use crate::duration::duration;
use crate::error::{Result, bail, ensure};
use crate::grpc::{CSI_VERSION, Endpoint};
use crate::host::mapping::Mounter;
use crate::id::InstanceId;
use crate::kms::KmsConfig;
use crate::monitoring::{ListenAddress, liveness};
use crate::operations::{ChainLimits, ControllerSettings};
use crate::params::boolean;
use crate::session::{Backend, SecretCache};

/// Makes the flag accept Go's syntax for a boolean: `--flag` or `--flag=false`, never `--flag false`.
fn switch(arg: clap::Arg) -> clap::Arg {
    arg.action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_parser(boolean)
        .value_name("BOOL")
}

/// A stateless CSI driver for Ceph RBD. With no command, it serves
#[derive(Debug, Parser)]
#[command(version = version(), args_override_self = true, mut_args = go_booleans)]
pub struct Flags {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// The unix socket to serve on
    #[arg(long, value_name = "URL", default_value = "unix:///tmp/csi.sock", value_parser = Endpoint::parse)]
    pub endpoint: Endpoint,

    /// A second socket, for replication, volume groups, fencing, reclaiming space and key rotation
    #[arg(long, value_name = "URL", value_parser = Endpoint::parse)]
    pub csi_addons_endpoint: Option<Endpoint>,

    /// The list of clusters, in ceph-csi's format
    #[arg(long, global = true, value_name = "FILE", default_value = "/etc/ceph-csi-config/config.json")]
    pub config: PathBuf,

    /// Holds <clusterID>/userID and userKey, for requests without secrets
    #[arg(long, global = true, value_name = "DIR")]
    pub credentials: Option<PathBuf>,

    /// False keeps --credentials to listings and the driver's own work, for tenants who bring their own secrets
    #[arg(long, default_value = "true")]
    credentials_for_requests: bool,

    /// Where encrypted volumes' keys are kept, in ceph-csi's format
    #[arg(long, global = true, value_name = "FILE", default_value = "/etc/ceph-csi-encryption-kms-config/config.json")]
    kms_config: PathBuf,

    /// Serve the Controller service; with neither this nor --nodeserver, both are served
    #[arg(long)]
    pub controllerserver: bool,

    /// Serve the Node service
    #[arg(long)]
    pub nodeserver: bool,

    /// This node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    pub nodeid: Option<String>,

    /// The name that StorageClasses and PVs refer to
    #[arg(long, global = true, value_name = "NAME", default_value = "stateless.rbd.csi", value_parser = driver_name)]
    pub drivername: String,

    /// Keeps apart orchestrators that share a pool; it goes into image names
    #[arg(long, global = true, value_name = "NAME", default_value = "default", value_parser = InstanceId::new)]
    pub instanceid: InstanceId,

    /// For volumes that name no mounter: rbd, rbd-nbd or rbd-fuse
    #[arg(long, global = true, value_name = "NAME", default_value = "rbd", value_parser = Mounter::parse)]
    pub default_mounter: Mounter,

    /// Put the names of PVC and PV on each image
    #[arg(long, default_value = "true")]
    pub setmetadata: bool,

    /// The orchestrator cluster's name, put on each image with them
    #[arg(long, global = true, value_name = "NAME")]
    pub clustername: Option<String>,

    /// The node labels that make up its topology [default: all of --node-labels]
    #[arg(long, value_name = "LABEL,...", value_delimiter = ',')]
    pub domainlabels: Vec<String>,

    /// The node's labels, where there is no Kubernetes to ask
    #[arg(long, value_name = "LABEL=VALUE,...", value_delimiter = ',', value_parser = label)]
    pub node_labels: Vec<(String, String)>,

    /// Read from the nearest OSD, in clusters whose config entry does not say
    #[arg(long)]
    pub enable_read_affinity: bool,

    /// The node labels that give its place in the CRUSH map
    #[arg(long, value_name = "LABEL,...", value_delimiter = ',')]
    pub crush_location_labels: Vec<String>,

    /// Blocklist a node's client when a volume is unpublished that the node has not unstaged, without waiting for Ceph to miss it
    #[arg(long)]
    pub enable_fencing: bool,

    /// List the health calls of CSI 1.13 among the capabilities; csi-sanity before 5.6 fails on those
    #[arg(long)]
    pub announce_volume_health: bool,

    /// How long a deleted volume can be undeleted, if its class does not say
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = duration)]
    pub retention: Duration,
    /// How often a node reads the limits of its krbd volumes
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub limit_interval: Duration,

    /// Flatten in the background when a clone has more ancestors than this
    #[arg(long, value_name = "N", default_value_t = 4)]
    rbdsoftmaxclonedepth: usize,

    /// Make a clone wait when it would have more than this
    #[arg(long, global = true, value_name = "N", default_value_t = 8)]
    rbdhardmaxclonedepth: usize,

    /// Flatten an image's clones in the background when it has this many snapshots
    #[arg(long, value_name = "N", default_value_t = 250)]
    minsnapshotsonimage: usize,

    /// Make snapshots and clones wait for that from this many on
    #[arg(long, global = true, value_name = "N", default_value_t = 450)]
    maxsnapshotsonimage: usize,

    /// On a node, the process limit of the driver's cgroup: -1 lifts it, 0 leaves it
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    pub pidlimit: i64,

    /// How often a call that is still running is logged; 0 for never
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub logslowopinterval: Duration,

    /// Serve /metrics and /healthz here
    #[arg(long, value_name = "[IP]:PORT", value_parser = ListenAddress::parse)]
    pub metrics_address: Option<ListenAddress>,
    #[command(flatten)]
    pub log: LogFlags,

    #[arg(long, hide = true, default_value = "rbd")]
    pub r#type: Role,
    #[command(flatten)]
    liveness: LivenessFlags,

    #[arg(long, hide = true)]
    pub enableprofiling: bool,

    #[command(flatten)]
    _ignored: IgnoredFlags,
}

fn version() -> &'static str {
    static TEXT: LazyLock<String> = LazyLock::new(|| {
        let own = env!("CARGO_PKG_VERSION");
        let commit = env!("BUILD_COMMIT");
        format!("{own}\ncommit {commit}\n{}\nCSI {CSI_VERSION}", library_version())
    });
    &TEXT
}

/// Applies [`switch`] to a boolean flag, and leaves any other flag as it is.
fn go_booleans(arg: clap::Arg) -> clap::Arg {
    if !matches!(arg.get_action(), ArgAction::SetTrue) {
        return arg;
    }
    let default = if arg.get_default_values().is_empty() { arg.default_value("false") } else { arg };
    switch(default)
}

/// Which of ceph-csi's containers this process stands in for.
#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub enum Role {
    Rbd,
    Liveness,
    Controller,
}

/// For `--type=liveness`.
#[derive(Args, Debug)]
struct LivenessFlags {
    #[arg(long, hide = true, default_value_t = 8080)]
    metricsport: u16,
    #[arg(long, hide = true, default_value = "/metrics")]
    metricspath: String,
    #[arg(long, hide = true, default_value = "60s", value_parser = duration)]
    polltime: Duration,
    #[arg(long, hide = true, default_value = "3s", value_parser = duration)]
    timeout: Duration,
}

/// Flags that tune parts of ceph-csi or its logger which have no counterpart here.
#[derive(Debug)]
struct IgnoredFlags;

impl IgnoredFlags {
    const WITH_VALUE: [&str; 16] = [
        "alsologtostderrthreshold",
        "drivernamespace",
        "feature-gates",
        "fusemountoptions",
        "histogramoption",
        "kernelmountoptions",
        "kubeconfig",
        "log_backtrace_at",
        "log_dir",
        "log_file_max_size",
        "pluginpath",
        "radosnamespacecephfs",
        "stagingpath",
        "stderrthreshold",
        "vmodule",
        "log_flush_frequency",
    ];
    const SWITCHES: [&str; 9] = [
        "add_dir_header",
        "automaxprocs",
        "enablegrpcmetrics",
        "forcecephkernelclient",
        "legacy_stderr_threshold_behavior",
        "one_output",
        "skip_headers",
        "skip_log_headers",
        "skipforceflatten",
    ];
}

impl Args for IgnoredFlags {
    fn augment_args(command: clap::Command) -> clap::Command {
        let hidden = |name: &'static str| clap::Arg::new(name).long(name).hide(true);
        command.args(Self::WITH_VALUE.map(hidden)).args(Self::SWITCHES.map(hidden).map(switch))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for IgnoredFlags {
    fn from_arg_matches(_: &clap::ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self)
    }

    fn update_from_arg_matches(&mut self, _: &clap::ArgMatches) -> Result<(), clap::Error> {
        Ok(())
    }
}

impl Flags {
    pub fn backend(&self) -> Arc<Backend> {
        let secrets = SecretCache::default();
        let own = OwnCredentials {
            directory: self.credentials.clone(),
            for_requests: self.credentials_for_requests,
            is_node: self.nodeserver && !self.controllerserver,
            read_secret: Box::new(move |reference| secrets.get(reference)),
        };
        Backend::new(Config::new(self.config.clone(), own), KmsConfig(self.kms_config.clone()), self.instanceid.clone())
    }

    pub fn chain_limits(&self) -> ChainLimits {
        ChainLimits {
            soft_depth: self.rbdsoftmaxclonedepth,
            hard_depth: self.rbdhardmaxclonedepth,
            soft_snapshots: self.minsnapshotsonimage,
            hard_snapshots: self.maxsnapshotsonimage,
        }
    }

    pub fn controller_settings(&self) -> ControllerSettings {
        ControllerSettings {
            set_metadata: self.setmetadata,
            cluster_name: self.clustername.clone(),
            default_mounter: self.default_mounter,
            chain: self.chain_limits(),
            fencing: self.enable_fencing,
            retention: self.retention,
        }
    }

    /// Returns the version and the flags that change what the driver does, for `doctor --bundle`.
    pub fn for_report(&self) -> serde_json::Value {
        serde_json::json!({
            "version": Vec::from_iter(version().lines()),
            "drivername": self.drivername,
            "instanceid": self.instanceid.as_str(),
            "clustername": self.clustername,
            "controllerserver": self.controllerserver,
            "nodeserver": self.nodeserver,
            "credentials": self.credentials.is_some(),
            "credentialsForRequests": self.credentials_for_requests,
            "defaultMounter": self.default_mounter.to_string(),
            "enableFencing": self.enable_fencing,
            "setmetadata": self.setmetadata,
            "retentionSeconds": self.retention.as_secs(),
            "chainLimits": format!("{:?}", self.chain_limits()),
        })
    }

    pub fn liveness(&self) -> Result<liveness::LivenessSettings> {
        let LivenessFlags { metricsport, metricspath, polltime, timeout } = &self.liveness;
        let address = format!("{}:{metricsport}", std::env::var("POD_IP").unwrap_or_default());
        Ok(liveness::LivenessSettings {
            endpoint: self.endpoint.clone(),
            address: ListenAddress::parse(&address).map_err(|fault| fault.about("POD_IP"))?,
            path: metricspath.clone(),
            interval: *polltime,
            timeout: *timeout,
        })
    }

    /// Validates the limits and the combinations of flags that clap cannot check.
    pub fn check(&self) -> Result<()> {
        let ChainLimits { soft_depth, hard_depth, soft_snapshots, hard_snapshots } = self.chain_limits();
        ensure!(
            (soft_depth.max(1)..=14).contains(&hard_depth),
            Invalid,
            "--rbdhardmaxclonedepth must be from 1 to 14, and at least --rbdsoftmaxclonedepth"
        );
        ensure!(
            (soft_snapshots.max(1)..=500).contains(&hard_snapshots),
            Invalid,
            "--maxsnapshotsonimage must be from 1 to 500, and at least --minsnapshotsonimage"
        );
        ensure!(self.limit_interval >= Duration::from_millis(100), Invalid, "--limit-interval must be at least 100ms");
        ensure!(!self.liveness.polltime.is_zero(), Invalid, "--polltime must not be 0");
        Ok(())
    }
}

fn label(text: &str) -> Result<(String, String)> {
    let is_plain =
        |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    match text.split_once('=') {
        Some((label, value)) if is_plain(label) && is_plain(value) => Ok((label.to_owned(), value.to_owned())),
        _ => bail!(Invalid, "expected LABEL=VALUE, of letters, digits and any of -_./"),
    }
}

fn driver_name(text: &str) -> Result<String> {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    let well_formed = text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|c| is_alphanumeric(c) || "-.".contains(c));
    ensure!(well_formed && text.len() <= 63, Invalid, "expected a domain name of at most 63 characters");
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Flags, String> {
        let args = ["rbd-csi"].into_iter().chain(line.split_whitespace()).map(Into::into);
        let flags = crate::cli::parse(args).map_err(|error| error.to_string())?;
        flags.check().map(|()| flags).map_err(|error| error.message)
    }

    #[test]
    fn flags_in_go_syntax_are_accepted() {
        let flags = parse(
            "--type=rbd -endpoint unix://csi/csi.sock --nodeid=a --nodeid=b -nodeserver --controllerserver=False -v=5 \
             --setmetadata=0 --pidlimit -1 --domainlabels= --drivername= --enable-fencing=false --skipforceflatten \
             --rbdhardmaxclonedepth=8 --csi-addons-endpoint=unix:///csi/addons.sock --logslowopinterval=1m30s",
        )
        .unwrap();
        assert_eq!(flags.endpoint.to_string(), "unix:///csi/csi.sock");
        assert_eq!((flags.nodeid.as_deref(), flags.drivername.as_str()), (Some("b"), "stateless.rbd.csi"));
        assert_eq!((flags.nodeserver, flags.controllerserver, flags.setmetadata), (true, false, false));
        assert_eq!((flags.pidlimit, flags.logslowopinterval.as_secs()), (-1, 90));
        assert!(parse("").unwrap().setmetadata);
    }

    #[test]
    fn driver_flags_are_accepted_before_and_after_the_command_name() {
        let flags =
            parse("--nodeid volumes volumes --endpoint unix:///a.sock --controllerserver --node n --retention=1h -v 5")
                .unwrap();
        assert_eq!(
            (flags.nodeid.as_deref(), flags.controllerserver, flags.retention.as_secs()),
            (Some("volumes"), true, 3600)
        );
        assert!(matches!(flags.command, Some(Command::Volumes(listing)) if listing.node.as_deref() == Some("n")));
        assert_eq!(parse("--instanceid=a usage --instanceid=b").unwrap().instanceid.as_str(), "b");
    }

    #[test]
    fn the_flags_that_ceph_csi_has_added_since_3_12_are_accepted() {
        parse(
            "--automaxprocs=true --kubeconfig=/k --legacy_stderr_threshold_behavior=false --alsologtostderrthreshold=INFO \
             --feature-gates=SlowGRPCRestart=false --enableprofiling=true",
        )
        .unwrap();
    }

    #[test]
    fn unknown_flags_and_unsupported_values_are_refused() {
        for (line, cause) in [
            ("--type=cephfs", "invalid value 'cephfs'"),
            ("--metrics-address=9808", "IP:PORT"),
            ("--endpoint=tcp://127.0.0.1:1", "unix socket"),
            ("--drivername=a_b", "domain name"),
            ("--nodeserver=yes", "neither true nor false"),
            ("--no-such-flag", "unexpected argument"),
        ] {
            assert!(parse(line).unwrap_err().contains(cause), "{line}");
        }
    }
}

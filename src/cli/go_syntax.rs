//! Go's flag syntax, which ceph-csi's deployments are written in.

use std::ffi::OsString;

/// Doubles the dash of `-flag`, and drops `--flag=`, which templates write for an unset value.
pub fn normalise(args: impl Iterator<Item = OsString>, command: &clap::Command) -> Vec<OsString> {
    let is_flag =
        |name| matches!(name, "help" | "version") || command.get_arguments().any(|arg| arg.get_long() == Some(name));
    let args: Vec<OsString> = args.collect();
    let mut normal = Vec::new();
    for arg in &args {
        let flag = arg.to_str().and_then(|text| text.strip_prefix("--").or(text.strip_prefix('-')));
        match flag.map(|flag| (flag, flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value))))) {
            Some((_, (name, Some("")))) if is_flag(name) => {}
            Some((flag, (name, _))) if is_flag(name) => normal.push(format!("--{flag}").into()),
            _ => normal.push(arg.clone()),
        }
    }
    normal
}

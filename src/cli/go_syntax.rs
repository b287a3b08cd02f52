//! Go's flag syntax, which ceph-csi's deployments are written in.

use std::ffi::OsString;

/// Doubles the dash of `-flag`, and drops `--flag=`, which templates write for an unset value.
pub fn normalise(args: impl Iterator<Item = OsString>, command: &clap::Command) -> Vec<OsString> {
    let is_flag =
        |name| matches!(name, "help" | "version") || command.get_arguments().any(|arg| arg.get_long() == Some(name));
    let args: Vec<OsString> = args.collect();
    let mut normal = Vec::new();
    for (index, arg) in args.iter().enumerate() {
        // The words after `--` belong to another program.
        if arg == "--" {
            normal.extend(args.iter().skip(index).cloned());
            break;
        }
        let flag = arg.to_str().and_then(|text| text.strip_prefix("--").or(text.strip_prefix('-')));
        match flag.map(|flag| (flag, flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value))))) {
            Some((_, (name, Some("")))) if is_flag(name) => {}
            Some((flag, (name, _))) if is_flag(name) => normal.push(format!("--{flag}").into()),
            _ => normal.push(arg.clone()),
        }
    }
    normal
}

/// Puts the driver's flags before the command's name, so that they can be pasted after it too.
pub fn hoist_driver_flags(args: Vec<OsString>, command: &clap::Command) -> Vec<OsString> {
    let flag_of = |command: &clap::Command, arg: &OsString| {
        let text = arg.to_str()?.strip_prefix("--")?;
        let (name, has_value) = text.split_once('=').map_or((text, false), |(name, _)| (name, true));
        let flag = command.get_arguments().find(|flag| flag.get_long() == Some(name))?;
        // Whether its value is the next word.
        Some(!has_value && flag.get_action().takes_values() && !flag.is_require_equals_set())
    };
    let (mut first, mut rest, mut subcommand) = (Vec::new(), Vec::new(), None);
    let mut args = args.into_iter();
    first.extend(args.next());
    while let Some(arg) = args.next() {
        match (subcommand.and_then(|subcommand| flag_of(subcommand, &arg)), flag_of(command, &arg)) {
            (None, Some(has_next)) => first.extend([arg].into_iter().chain(args.by_ref().take(has_next.into()))),
            (Some(has_next), _) => rest.extend([arg].into_iter().chain(args.by_ref().take(has_next.into()))),
            (None, None) if arg == "--" => rest.extend([arg].into_iter().chain(args.by_ref())),
            (None, None) => {
                subcommand = subcommand.or_else(|| command.find_subcommand(&arg));
                rest.push(arg);
            }
        }
    }
    [first, rest].concat()
}

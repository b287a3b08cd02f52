//! Translates Go's flag syntax, which ceph-csi's deployments use, into the syntax that clap parses.

use std::ffi::{OsStr, OsString};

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
        let Some(flag) = without_dashes(arg) else {
            normal.push(arg.clone());
            continue;
        };
        let (name, is_unset) = match flag.split_once('=') {
            Some((name, value)) => (name, value.is_empty()),
            None => (flag, false),
        };
        if !is_flag(name) {
            normal.push(arg.clone());
        } else if !is_unset {
            normal.push(format!("--{flag}").into());
        }
    }
    normal
}

/// Removes one or two leading dashes. Returns `None` if the argument does not start with a dash.
fn without_dashes(arg: &OsStr) -> Option<&str> {
    let text = arg.to_str()?;
    text.strip_prefix("--").or(text.strip_prefix('-'))
}

/// If `arg` is a long flag of `command`, returns how many of the following arguments are its value, which is 0 or 1.
fn count_value_arguments(command: &clap::Command, arg: &OsStr) -> Option<usize> {
    let text = arg.to_str()?.strip_prefix("--")?;
    let (name, has_value) = match text.split_once('=') {
        Some((name, _)) => (name, true),
        None => (text, false),
    };
    let flag = command.get_arguments().find(|flag| flag.get_long() == Some(name))?;
    let takes_next = !has_value && flag.get_action().takes_values() && !flag.is_require_equals_set();
    Some(usize::from(takes_next))
}

/// Moves the driver's flags in front of the command's name, so that an operator can also type them after the name.
pub fn hoist_driver_flags(args: Vec<OsString>, command: &clap::Command) -> Vec<OsString> {
    let mut args = args.into_iter();
    let Some(program) = args.next() else { return Vec::new() };
    let mut front = vec![program];
    let mut rest = Vec::new();
    let mut subcommand = None;

    while let Some(arg) = args.next() {
        if let Some(subcommand) = subcommand
            && let Some(count) = count_value_arguments(subcommand, &arg)
        {
            rest.push(arg);
            rest.extend(args.by_ref().take(count));
        } else if let Some(count) = count_value_arguments(command, &arg) {
            front.push(arg);
            front.extend(args.by_ref().take(count));
        } else if arg == "--" {
            rest.push(arg);
            rest.extend(args.by_ref());
        } else {
            if subcommand.is_none() {
                subcommand = command.find_subcommand(&arg);
            }
            rest.push(arg);
        }
    }
    [front, rest].concat()
}

//! The system calls that the standard library lacks.

#![allow(unsafe_code, reason = "these are calls into libc")]

use std::ffi::{CString, c_char, c_int, c_short, c_uint, c_ulong};
use std::io::{Error, ErrorKind, Result};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

pub const SIGKILL: c_int = 9;
pub const SIGTERM: c_int = 15;
pub const RLIMIT_FSIZE: c_int = 1;
pub const RLIMIT_NPROC: c_int = 6;

const SIGHUP: c_int = 1;
const SIGINT: c_int = 2;
const PR_SET_DUMPABLE: c_int = 4;
const PR_SET_CHILD_SUBREAPER: c_int = 36;
const POLLIN: c_short = 1;
const W_OK: c_int = 2;
const P_ALL: c_int = 0;
const WNOHANG: c_int = 1;
const WEXITED: c_int = 4;
const WNOWAIT: c_int = 0x100_0000;
/// This also means children that were made to send another signal than SIGCHLD.
const WALL: c_int = 0x4000_0000;

#[repr(C)]
struct PollFd {
    descriptor: c_int,
    events: c_short,
    returned_events: c_short,
}

// SAFETY: these are libc's signatures, and each reference is to as much memory as the call uses.
unsafe extern "C" {
    pub safe fn kill(process: c_int, signal: c_int) -> c_int;
    safe fn signal(number: c_int, handler: extern "C" fn(c_int)) -> usize;
    safe fn waitpid(process: c_int, status: &mut c_int, options: c_int) -> c_int;
    safe fn waitid(kind: c_int, id: c_uint, info: &mut [u64; 16], options: c_int) -> c_int;
    safe fn setrlimit64(resource: c_int, soft_and_hard: &[u64; 2]) -> c_int;
    fn poll(descriptors: &mut PollFd, count: c_ulong, timeout_ms: c_int) -> c_int;
    fn access(path: *const c_char, mode: c_int) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
}

/// Makes orphans come to this process, and keeps others from ending it by mistake, from tracing it
/// and from opening its files.
pub fn become_init() -> Result<()> {
    // Unlike an ignored signal, a handled one is not passed on to commands.
    extern "C" fn do_nothing(_: c_int) {}
    for number in [SIGHUP, SIGINT, SIGTERM] {
        signal(number, do_nothing);
    }
    for (option, value) in [(PR_SET_CHILD_SUBREAPER, 1), (PR_SET_DUMPABLE, 0)] {
        // SAFETY: both options take one number.
        if unsafe { prctl(option, value as c_ulong) } != 0 {
            return Err(Error::last_os_error());
        }
    }
    Ok(())
}

/// Starts a thread. At a limit on processes, that is an error and not a panic.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().spawn(work).map(drop)
}

pub fn has_children() -> bool {
    waitid(P_ALL, 0, &mut [0; 16], WEXITED | WNOWAIT | WALL | WNOHANG) == 0
}

/// Waits until a child can be reaped, or there is none.
pub fn wait_for_exit() {
    waitid(P_ALL, 0, &mut [0; 16], WEXITED | WNOWAIT | WALL);
}

/// Returns the id and the status of a child that has ended, if one has.
pub fn reap_one() -> Option<(u32, c_int)> {
    let mut status = 0;
    let id = waitpid(-1, &mut status, WNOHANG | WALL);
    (id > 0).then_some((id as u32, status))
}

/// Whether a read would return at once, now or within the timeout.
pub fn is_readable(source: &impl AsRawFd, timeout_ms: c_int) -> bool {
    let mut entry = PollFd {
        descriptor: source.as_raw_fd(),
        events: POLLIN,
        returned_events: 0,
    };
    // SAFETY: there is one entry.
    unsafe { poll(&mut entry, 1, timeout_ms) > 0 }
}

/// Whether the path lies in a read-only mount.
pub fn is_read_only(path: &Path) -> bool {
    let Ok(path) = CString::new(path.as_os_str().as_encoded_bytes()) else {
        return false;
    };
    // SAFETY: the path ends in a NUL.
    let is_refused = unsafe { access(path.as_ptr(), W_OK) } != 0;
    is_refused && Error::last_os_error().kind() == ErrorKind::ReadOnlyFilesystem
}

/// Gives the command a limit that it cannot raise. It keeps a lower one that it has already.
pub fn limit(command: &mut Command, resource: c_int, most: u64) {
    // SAFETY: the closure makes one system call, and touches no lock.
    unsafe {
        command.pre_exec(move || {
            setrlimit64(resource, &[most, most]);
            Ok(())
        });
    }
}

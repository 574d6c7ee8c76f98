//! What the trainer asks of a sandbox's first process, and what that replies.
//!
//! A number is 8 bytes, and anything longer starts with its length.

#![allow(dead_code, reason = "each side writes what the other reads")]

use std::io::{Error, ErrorKind, Read, Result};

/// A request, without the number that its reply repeats.
#[derive(Debug, PartialEq)]
pub enum Request {
    /// Comes first. The reply has the `port` that leads to the gateway.
    Start(Start),
    Run(Run),
    /// Ends every other process. They have this long between SIGTERM and SIGKILL.
    EndAll {
        grace_ms: u64,
    },
    /// Copies what is in one folder into another, and gives the copies to a user.
    Copy {
        from: String,
        to: String,
        user: String,
    },
    /// Makes an empty folder that anyone may write to, in place of whatever is there.
    Clear {
        path: String,
    },
    /// Replies with a file's `size`, and with the file as `stdout` unless it is too large.
    Read {
        path: String,
        max_bytes: u64,
    },
    /// Makes the working directory usable again, if a command has removed or locked it.
    Restore,
    /// Makes the rollout's folder safe to read from outside.
    HandOver,
    /// Removes the links that commands have made into these folders.
    Unlink {
        folders: Vec<String>,
    },
}

/// How a sandbox is laid out and limited. An empty text or a 0 means none.
#[derive(Debug, Default, PartialEq)]
pub struct Start {
    /// Where commands start.
    pub workdir: String,
    /// The folder that the trainer can see too.
    pub shared: String,
    /// The Unix socket that leads to the gateway.
    pub gate: String,
    pub max_memory_bytes: u64,
    pub max_processes: u64,
    pub max_disk_bytes: u64,
    /// The folders that commands are meant to write to.
    pub writable_folders: Vec<String>,
    /// Whether the kernel counts its processes apart from the user's others.
    pub has_own_users: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Run {
    pub words: Vec<String>,
    /// `NAME=VALUE` sets a variable, and `NAME` removes it.
    pub variables: Vec<String>,
    /// A name or an id, with or without `:GROUP`. It is empty for the sandbox's own.
    pub user: String,
    pub input: Vec<u8>,
    /// 0 is no limit.
    pub timeout_ms: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    /// Why the request could not be done, or nothing.
    pub error: String,
    pub port: u64,
    /// It is `None` if there is no such file.
    pub size: Option<u64>,
    /// As `wait` encodes it.
    pub status: u64,
    pub has_timed_out: bool,
    /// The end of stdout.
    pub stdout: Vec<u8>,
    /// How much came before that.
    pub dropped: u64,
    /// The end of stderr.
    pub stderr: Vec<u8>,
}

impl Request {
    pub fn encode(&self, id: u64) -> Vec<u8> {
        let mut out = Encoder::default();
        out.number(id);
        match self {
            Self::Start(start) => out
                .text("start")
                .text(&start.workdir)
                .text(&start.shared)
                .text(&start.gate)
                .number(start.max_memory_bytes)
                .number(start.max_processes)
                .number(start.max_disk_bytes)
                .texts(&start.writable_folders)
                .number(start.has_own_users.into()),
            Self::Run(run) => out
                .text("run")
                .texts(&run.words)
                .texts(&run.variables)
                .text(&run.user)
                .bytes(&run.input)
                .number(run.timeout_ms),
            Self::EndAll { grace_ms } => out.text("end all").number(*grace_ms),
            Self::Copy { from, to, user } => out.text("copy").text(from).text(to).text(user),
            Self::Clear { path } => out.text("clear").text(path),
            Self::Read { path, max_bytes } => out.text("read").text(path).number(*max_bytes),
            Self::Restore => out.text("restore"),
            Self::HandOver => out.text("hand over"),
            Self::Unlink { folders } => out.text("unlink").texts(folders),
        };
        out.0
    }

    /// Reads a request, and returns it with its number.
    pub fn decode(source: impl Read) -> Result<(u64, Self)> {
        let mut source = Decoder(source);
        let id = source.number()?;
        let request = match source.text()?.as_str() {
            "start" => Self::Start(Start {
                workdir: source.text()?,
                shared: source.text()?,
                gate: source.text()?,
                max_memory_bytes: source.number()?,
                max_processes: source.number()?,
                max_disk_bytes: source.number()?,
                writable_folders: source.texts()?,
                has_own_users: source.number()? != 0,
            }),
            "run" => Self::Run(Run {
                words: source.texts()?,
                variables: source.texts()?,
                user: source.text()?,
                input: source.bytes()?,
                timeout_ms: source.number()?,
            }),
            "end all" => Self::EndAll {
                grace_ms: source.number()?,
            },
            "copy" => Self::Copy {
                from: source.text()?,
                to: source.text()?,
                user: source.text()?,
            },
            "clear" => Self::Clear {
                path: source.text()?,
            },
            "read" => Self::Read {
                path: source.text()?,
                max_bytes: source.number()?,
            },
            "restore" => Self::Restore,
            "hand over" => Self::HandOver,
            "unlink" => Self::Unlink {
                folders: source.texts()?,
            },
            _ => return Err(ErrorKind::InvalidData.into()),
        };
        Ok((id, request))
    }
}

impl Reply {
    /// The whole starts with its length, so that it can be received before it is read.
    pub fn encode(&self, id: u64) -> Vec<u8> {
        let mut body = Encoder::default();
        body.number(id)
            .text(&self.error)
            .number(self.port)
            .number(self.size.map_or(0, |size| size + 1))
            .number(self.status)
            .number(self.has_timed_out.into())
            .bytes(&self.stdout)
            .number(self.dropped)
            .bytes(&self.stderr);
        let mut whole = Encoder::default();
        whole.bytes(&body.0);
        whole.0
    }

    /// Reads what follows that length, and returns it with its request's number.
    pub fn decode(body: &[u8]) -> Result<(u64, Self)> {
        let mut source = Decoder(body);
        let id = source.number()?;
        let reply = Self {
            error: source.text()?,
            port: source.number()?,
            size: source.number()?.checked_sub(1),
            status: source.number()?,
            has_timed_out: source.number()? != 0,
            stdout: source.bytes()?,
            dropped: source.number()?,
            stderr: source.bytes()?,
        };
        Ok((id, reply))
    }
}

#[derive(Default)]
struct Encoder(Vec<u8>);

impl Encoder {
    fn number(&mut self, number: u64) -> &mut Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.number(bytes.len() as u64).0.extend(bytes);
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.bytes(text.as_bytes())
    }

    fn texts(&mut self, texts: &[String]) -> &mut Self {
        self.number(texts.len() as u64);
        for text in texts {
            self.text(text);
        }
        self
    }
}

struct Decoder<R>(R);

impl<R: Read> Decoder<R> {
    fn number(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn bytes(&mut self) -> Result<Vec<u8>> {
        let length = self.number()?;
        let mut bytes = Vec::new();
        if (&mut self.0).take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes)
    }

    fn text(&mut self) -> Result<String> {
        String::from_utf8(self.bytes()?).map_err(Error::other)
    }

    fn texts(&mut self) -> Result<Vec<String>> {
        (0..self.number()?).map(|_| self.text()).collect()
    }
}

//! The `rllm_train` package, which comes inside the binary, so that any Python can run a function.

use std::path::Path;

macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../../python/rllm_train/", $name))),)*]
    };
}

/// Each file's name and content.
const FILES: &[(&str, &str)] = files![
    "__init__.py",
    "_commands.py",
    "_forks.py",
    "_functions.py",
    "_imports.py",
    "_json.py",
    "_process.py",
    "_reasoning_gym.py",
    "_rllm.py",
    "_server.py",
    "_worker.py",
    "client.py",
    "config.py",
    "results.py",
    "sandbox.py",
    "trainer.py",
    "types.py",
];

/// Writes the package into `folder`, from which Python can then import it.
pub(super) fn unpack(folder: &Path) -> std::io::Result<()> {
    let package = folder.join("rllm_train");
    std::fs::create_dir(&package)?;
    for (name, content) in FILES {
        std::fs::write(package.join(name), content)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_module_of_the_package_is_left_out() {
        let package = Path::new(env!("CARGO_MANIFEST_DIR")).join("../python/rllm_train");
        for entry in std::fs::read_dir(package).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let is_listed = FILES.iter().any(|(listed, _)| *listed == name);
            assert!(is_listed || !name.ends_with(".py"), "{name}");
        }
    }
}

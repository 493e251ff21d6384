#include "model.hpp"
#include "vit/hub/find_model.hpp"

namespace vit {

Path find_model(const std::string& name, DownloadObserver& observer, FetchFiles files) {
  Path folder = path_of(name);
  try {
    if (std::filesystem::is_directory(folder)) return folder;
    require(!std::filesystem::exists(folder), folder,
            " is a file; a model is a folder with config.json and model.safetensors");
    return hub::hub_model(hub::HubName::parse(name), hub::HubSettings::from_environment(), observer,
                          files);
  } catch (const std::filesystem::filesystem_error& error) {
    fail(error.what());
  }
}

Path find_model(const std::string& name) {
  DownloadObserver silent;
  return find_model(name, silent);
}

Path find_base_model(const Path& folder, DownloadObserver& observer) {
  const std::optional<std::string> name = base_model_name(folder);
  try {
    return name ? find_model(*name, observer) : Path{};
  } catch (const DownloadCancelled&) {
    throw;
  } catch (const Error& error) {
    fail("the base model of the adapter ", folder, ": ", error.what());
  }
}

}  // namespace vit

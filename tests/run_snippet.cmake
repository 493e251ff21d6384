# Runs PROGRAM in a fresh folder that has the checkout's data and fixtures, as the docs assume.
set(folder "${PROGRAM}.run")
file(REMOVE_RECURSE "${folder}")
file(COPY "${SOURCE_DIR}/data" DESTINATION "${folder}")
file(COPY "${SOURCE_DIR}/tests/fixtures" DESTINATION "${folder}/tests")
execute_process(COMMAND ${EMULATOR} "${PROGRAM}" WORKING_DIRECTORY "${folder}" COMMAND_ERROR_IS_FATAL ANY)
